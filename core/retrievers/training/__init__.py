"""The code that the trained retrievers share: prompt scoring, stored states and subset experiments."""
