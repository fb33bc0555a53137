extends: reverse
layouts:
  - {input: "{{ sQuestion | trim }}", output: lSolutions.0}
  - {input: input, output: output_answer}
  - {input: question, output: answer}
grader: number
