extends: gsm8k
layouts:
  - input: |-
      {{ pre_text | join(' ') }}
      {{ table | map('join', ' | ') | join('\n') }}
      {{ post_text | join(' ') }}
      Question: {{ qa.question }}
    match: qa.question
    output: "{{ qa.program }}\nThe answer is {{ qa.exe_ans }}"
    gold: qa.exe_ans
  - input: &page |-
      {{ pre_text | join(' ') }}
      {{ table | map('join', ' | ') | join('\n') }}
      {{ post_text | join(' ') }}
      Question: {{ question }}
    match: question
    output: "{{ program }}\nThe answer is {{ answer }}"
    gold: answer
  - input: *page
    match: question
    output: "{{ program_re }}\nThe answer is {{ answer or final_result }}"
    gold: "{{ answer or final_result }}"
instruction: Answer the question about the report. Show the calculation, then end with "The answer is" and the result.
format: "Report: {input}\nAnswer: {output}"
grader: finqa
