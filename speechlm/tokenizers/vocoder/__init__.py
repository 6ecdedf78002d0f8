"""A small source-filter vocoder for the mel tokenizers, which stage 3 trains.

From the frames that the tokens stand for, a network tells the pitch and two filters: one for a
train of pulses at that pitch, and one for noise. No phase has to be learnt or searched for, so it
trains in minutes on a CPU.
"""
