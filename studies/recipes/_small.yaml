# What --small changes in every recipe. A recipe's own `small` section overrides this.
models: [openai-community/gpt2, HuggingFaceTB/SmolLM2-135M-Instruct]
tasks: [reverse]
