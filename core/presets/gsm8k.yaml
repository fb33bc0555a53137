# The prompt of GradS's Table 4. The paper does not print its task lines, so the instructions are ours.
input: question
output: answer
instruction: "Solve the math problem step by step, then give the final number after ####."
format: "Question: {input}\nAnswer: {output}"
frame:
  - "Below are some examples\n---"
  - "---\nBased on the above instruction and examples, solve the following problem."
chat: true
multiline: true
max_new_tokens: 512
grader: number
