extends: reverse
