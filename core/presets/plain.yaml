input: input
output: output
