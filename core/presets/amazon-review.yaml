extends: gsm8k
layouts:
  - {input: reviewText, output: overall}
  - {input: text, output: rating}
names: {1.0: 1, 2.0: 2, 3.0: 3, 4.0: 4, 5.0: 5}
instruction: Say how many stars, from 1 to 5, the writer of the review gave.
format: "Review: {input}\nRating: {output}"
max_new_tokens: 64
grader: rating
