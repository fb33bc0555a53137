extends: reverse
layouts:
  - {input: sentence, output: label}
  - {input: text, output: label}
  - input: "{{ line[2:] if line[:2] in ('0 ', '1 ') else line }}"
    output: "{{ line[0] if line[:2] in ('0 ', '1 ') else '' }}"
names: [negative, positive]
grader: label
