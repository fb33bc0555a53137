layouts:
  - {input: text, output: coarse_label}
  - input: "{{ line.partition(' ')[2] if ':' in line.split()[0].rstrip(':') else line }}"
    output: "{{ line.partition(':')[0] if ':' in line.split()[0].rstrip(':') else '' }}"
names:
  {ABBR: abbreviation, ENTY: entity, DESC: description, HUM: human, LOC: location, NUM: number,
   0: abbreviation, 1: entity, 2: description, 3: human, 4: location, 5: number}
format: "Question: {input}\nType: {output}"
grader: label
