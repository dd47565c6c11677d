"""Whether pcformer works on this machine's GPU, and how fast: python -m pcformer.gpu_check"""
