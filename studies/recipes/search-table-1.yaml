# Cluster-based Search, Tables 1 and 4, and Figure 7.
format: 1
study: search
settings: {limit: 1000, values: 6, order: "first,first-last,exhaustive", criterion: "ideal,dumb"}
models: [EleutherAI/gpt-neo-2.7B, meta-llama/Llama-2-7b-hf, mosaicml/mpt-7b]
tasks: [sst2, language-id, sst2-symbolic, language-id-symbolic, reverse, repeat]
small:
  settings: {limit: 2}
