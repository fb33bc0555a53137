extends: gsm8k
layouts:
  - {input: problem, output: solution}
  - {input: reward_model.ground_truth.question, output: reward_model.ground_truth.solution}
instruction: Solve the math problem step by step, then put the final answer in \boxed{}.
max_new_tokens: 1024
grader: math
