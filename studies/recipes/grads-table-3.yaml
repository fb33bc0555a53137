# GradS, Table 3.
format: 1
study: layers
settings: {shots: 3, select: grads-literal, values: "0,5,10,15,20,25,30,31"}
models:
  - {model: meta-llama/Llama-3.1-8B-Instruct, max_new_tokens: 32768}
tasks: [gsm8k, math, arc-challenge, mmlu-pro]
small:
  tasks: [{pool: "sample:tickets-pool.csv", queries: "sample:tickets-queries.csv", input: ticket, output: queue}]
  settings: {values: "0,5,-1"}
