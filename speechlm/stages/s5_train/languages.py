from speechlm.stages.s5_train.optional_tables import with_optional_tables as with_languages

__all__ = ["with_languages"]
