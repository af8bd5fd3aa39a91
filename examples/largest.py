def correct(completions, answer, **columns):
    """1 if the reply's last word is the row's answer."""
    return [float(c.rstrip(".").split()[-1:] == [a]) for c, a in zip(completions, answer, strict=True)]
