# GradS, Table 9.
format: 1
study: ablations
settings: {shots: 3, select: grads-literal}
models:
  - {model: meta-llama/Llama-3.1-8B-Instruct, max_new_tokens: 32768}
tasks: [gsm8k, math, arc-challenge, mmlu-pro, amazon-review, finqa]
small:
  tasks: [{pool: "sample:tickets-pool.csv", queries: "sample:tickets-queries.csv", input: ticket, output: queue}]
  settings: {limit: 30}
