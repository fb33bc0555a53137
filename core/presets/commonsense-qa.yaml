extends: reverse
layouts:
  - input: "{{ question }} {{ choices.text | lettered(' ') }}"
    output: answerKey
  - input: "{{ question.stem }} {{ question.choices | map(attribute='text') | lettered(' ') }}"
    output: answerKey
grader: choice
