base: whisper_zero_shot.yaml
