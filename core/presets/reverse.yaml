# The format of Cluster-based Search, section 2.2.
extends: plain
format: "{input} → {output}"
separator: "\n"
