# Where each task of a recipe is read from. DATA is --data, which holds the publishers' files.
gsm8k: {pool: DATA/gsm8k/train.jsonl.gz, queries: DATA/gsm8k/test.jsonl.gz}
math: {pool: DATA/math/train.parquet, queries: DATA/math/math500_test.jsonl.gz}
arc-challenge:
  pool: DATA/arc_challenge/train_1119_flattened.json.gz
  queries: DATA/arc_challenge/ARC-Challenge-Test.jsonl.gz
mmlu-pro: {pool: DATA/mmlu_pro/validation.jsonl.gz, queries: DATA/mmlu_pro/test_sample3000.jsonl.gz, limit: 1000}
amazon-review: {pool: DATA/amazon_reviews/pool.jsonl.gz, queries: DATA/amazon_reviews/test.jsonl.gz, pool_size: 1800, limit: 200}
finqa: {pool: DATA/finqa/train.json.gz, queries: DATA/finqa/test.json.gz}
sst2: &sst2 {pool: DATA/sst2/stsa.binary.train.txt.gz, queries: DATA/sst2/stsa.binary.test.txt.gz}
sst2-symbolic: *sst2
language-id: &languages {pool: DATA/language_identification/valid.csv.gz, queries: DATA/language_identification/test.csv.gz}
language-id-symbolic: *languages
commonsense-qa: {pool: DATA/commonsense_qa/train_rand_split.jsonl.gz, queries: DATA/commonsense_qa/dev_rand_split.jsonl.gz}
addsub: {pool: DATA/addsub/AddSub.json.gz, queries: DATA/addsub/AddSub.json.gz}  # a query never sees itself
reverse: {pool: "sample:reverse-pool.csv", queries: "sample:reverse-queries.csv"}
repeat: {pool: "sample:repeat-pool.csv", queries: "sample:repeat-queries.csv"}
