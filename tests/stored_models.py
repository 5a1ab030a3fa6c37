"""The architecture behind the files in tests/data that releases wrote. Never change it."""

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

X = torch.linspace(-1, 1, 48).view(2, 3, 8)


class EveryLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(3, 5, 3, padding=1)
        self.act = nn.Tanh()
        self.first, self.tied = nn.Linear(8, 8), nn.Linear(8, 8)
        self.tied.weight = self.first.weight
        self.transposed = Conv1D(6, 8)
        self.attention = nn.MultiheadAttention(6, 2, batch_first=True)
        self.lstm = nn.LSTM(6, 4, batch_first=True)
        self.cell = nn.GRUCell(4, 4)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        x = self.transposed(self.tied(self.first(self.act(self.conv(x))).tanh()))
        x = self.lstm(x + self.attention(x, x, x)[0])[0]
        return self.head(self.cell(x[:, -1], x[:, 0]))
