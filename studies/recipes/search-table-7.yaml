# Cluster-based Search, Table 7.
format: 1
study: shots
settings: {limit: 1000, select: random, values: "4,8"}
models: [openai-community/gpt2-xl, huggyllama/llama-7b, meta-llama/Llama-2-13b-hf, huggyllama/llama-30b]
tasks: [reverse]
small:
  settings: {limit: 100}
