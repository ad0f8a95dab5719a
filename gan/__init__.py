"""Train and score the models of "The Bures Metric for Generative Adversarial Networks".

The commands are `gan.train`, `gan.sample`, `gan.evaluate` and `gan.tables`.
"""
