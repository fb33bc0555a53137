# GradS, Table 2, and Table 8's times. It does not say what its baselines were given to train on.
format: 1
study: baselines
settings: {shots: 3, train_budget: 100000}
models:
  - {model: meta-llama/Llama-3.1-8B-Instruct, max_new_tokens: 32768}
  - {model: meta-llama/Llama-3.1-70B-Instruct, max_new_tokens: 32768}
  - {model: deepseek-ai/DeepSeek-R1-Distill-Llama-8B, thinking: true}
  - {model: Qwen/Qwen3-8B, thinking: true}
tasks: [gsm8k, math, arc-challenge, mmlu-pro, amazon-review, finqa]
small:
  tasks: [{pool: "sample:tickets-pool.csv", queries: "sample:tickets-queries.csv", input: ticket, output: queue}]
  settings: {limit: 8, pool_size: 24, train_budget: 64}
