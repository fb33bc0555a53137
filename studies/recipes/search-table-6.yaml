# Cluster-based Search, Table 6. It does not print its instruction, so this one is ours.
format: 1
study: search
settings: {limit: 1000, values: 6, order: "random,first,exhaustive", criterion: entropy, instruction: Reverse the letters.}
models: [openai-community/gpt2-xl, EleutherAI/gpt-neo-2.7B, meta-llama/Llama-2-13b-hf]
tasks: [reverse]
small:
  settings: {limit: 10, order: "random,first"}
