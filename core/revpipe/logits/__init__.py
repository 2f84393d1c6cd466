"""Keeps a model's logits from being made whole, without any change to the model.

At the end of a model's own forward, a product that is much wider than its input is not computed. Forward gets
a lazy tensor instead, and whatever it does to that is noted as further steps. A step that makes the logits
small, such as a cross-entropy, then runs all of them on a few positions at a time. A step that cannot run so
makes the logits whole, and they become an ordinary tensor.

A chunk of logits is as large as the hidden state, but has at least 64 positions on a CPU and 1,024 on a GPU.
A trained head gets a temporary gradient if the loss is logged, or goes through a function that is not linear,
before `loss_fn` returns.

A *row* is one position's logits. They lie along the *class dimension*.

    head.py         catches the product, and decides what becomes of each operation on a lazy tensor
    rules.py        finds out whether an operation keeps the rows apart
    steps.py        the noted operations, which can run whole or on some rows
    reductions.py   runs them chunk by chunk, for a value and its gradients
    gradients.py    collects the chunks' gradients
"""
