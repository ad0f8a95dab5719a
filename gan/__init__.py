"""Train and score the models of "The Bures Metric for Generative Adversarial Networks", or your own.

The commands are `gan.train`, `gan.sample`, `gan.evaluate`, `gan.score` and `gan.tables`.
"""
