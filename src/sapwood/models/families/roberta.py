"""RoBERTa and XLM-RoBERTa: BERT with positions that start after the padding token's id."""

from sapwood.models.families.bert import Bert


class Roberta(Bert):
    model_types = ["roberta", "xlm-roberta"]
    classifier_names = ("classifier.dense", "classifier.out_proj")

    def first_position(self) -> int:
        return self.config.size("pad_token_id", 1, least=0) + 1
