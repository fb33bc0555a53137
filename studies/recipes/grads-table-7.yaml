# GradS, Table 7. It samples its answers, at a temperature that it does not give; this is the model's own.
format: 1
study: baselines
settings: {shots: 3, select: grads-literal, seeds: 5, temperature: 0.6}
models:
  - {model: meta-llama/Llama-3.1-8B-Instruct, max_new_tokens: 32768}
tasks: [gsm8k, math, arc-challenge, mmlu-pro, amazon-review, finqa]
small:
  tasks: [{pool: "sample:tickets-pool.csv", queries: "sample:tickets-queries.csv", input: ticket, output: queue}]
  settings: {limit: 10, seeds: 2}
