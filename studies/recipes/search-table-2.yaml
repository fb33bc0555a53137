# Cluster-based Search, Tables 2 and 3.
format: 1
study: search
settings: {limit: 1000, values: 6, criterion: entropy, seeds: 10}
models: [EleutherAI/gpt-neo-2.7B, microsoft/phi-2, Qwen/Qwen2.5-14B]
tasks: [sst2-symbolic, language-id-symbolic, reverse, repeat, commonsense-qa, addsub]
small:
  settings: {limit: 2, seeds: 1}
