def distinct(completions, **columns):
    return [len(set(completion)) / 8 for completion in completions]
