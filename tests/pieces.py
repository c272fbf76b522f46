import io

from sentencepiece import SentencePieceTrainer

TEXT = ["Hello World! I am icetk.", "We the people of the United States", "你好 世界"]


def write_ice_text_model(path):
    """A small SentencePiece model with the first ids of icetk's."""
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT),
        model_writer=model,
        vocab_size=60,
        hard_vocab_limit=False,
        character_coverage=1.0,
        pad_id=3,
        user_defined_symbols=["<n>"],
        minloglevel=2,
    )
    path.write_bytes(model.getvalue())
    return path
