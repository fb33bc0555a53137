extends: sst2
names: {0: x y z, 1: a b c, negative: x y z, positive: a b c}
