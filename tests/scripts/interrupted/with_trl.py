import datasets
import language
import peft
import tokenizers
import transformers
import trl

words = tokenizers.models.WordLevel({str(n): n for n in range(50)}, unk_token="0")
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(words), eos_token="0", pad_token="0"
)
trainer = trl.SFTTrainer(
    language.model(),
    trl.SFTConfig(**language.ARGUMENTS, bf16=False),
    train_dataset=datasets.Dataset.from_dict({"input_ids": language.rows()}),
    processing_class=tokenizer,
    peft_config=peft.LoraConfig(task_type="CAUSAL_LM", lora_dropout=0.1, fan_in_fan_out=True),
    callbacks=[language.Progress()],
)
trainer.train()
language.finish(trainer)
