extends: gsm8k
layouts:
  - input: &question "{{ question }}\n{{ options | reject('eq', 'N/A') | lettered }}"
    # Only the validation split has chains of thought.
    output: "{{ (cot_content or '').removeprefix('A: ') or 'The answer is (%s).' % answer }}"
    gold: answer
  - {input: *question, output: "The answer is ({{ answer }}).", gold: answer}
instruction: Think step by step, then end with "The answer is (X)", where X is the letter of the right option.
max_new_tokens: 1024
grader: choice
