extends: gsm8k
layouts:
  - input: "{{ question }}\n{{ choices.text | lettered }}"
    output: answerKey
  - input: "{{ question.stem }}\n{{ question.choices | map(attribute='text') | lettered }}"
    output: answerKey
  # As LLM-Adapters flattens it.
  - input: |-
      {% set question, options = instruction.partition(': ')[2].split('\n\nAnswer format')[0].split('\n\nAnswer1: ') -%}
      {{ question }}
      (A) {{ options | replace(' Answer2: ', '\n(B) ') | replace(' Answer3: ', '\n(C) ')
                     | replace(' Answer4: ', '\n(D) ') | replace(' Answer5: ', '\n(E) ') }}
    output: "{{ answer.removeprefix('answer') }}"
names: {1: A, 2: B, 3: C, 4: D, 5: E}
instruction: Answer the science question with the letter of the right option.
max_new_tokens: 256
grader: choice
