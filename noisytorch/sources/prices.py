"""The energy of each operation."""

from dataclasses import dataclass

from noisytorch._checks import check_level

UNSTATED_BITS = 8  # A converter that does not round is priced as one of this width.


@dataclass(frozen=True, kw_only=True)
class Prices:
    """Joules for each operation. The defaults are rough, and leave out moving the data.

    Attributes:
        adc_per_bit: An output converter of b bits takes `adc_per_bit * b + adc_thermal * 4**b`,
            as at 1 V in ZigZag-IMC, the model of Sun et al., "Analog or digital in-memory
            computing? Benchmarking through quantitative modeling".
        adc_thermal: The second constant of that formula.
        dac_per_bit: For each bit of an input converter: 50 fF at 1 V, from the same model.
        analog_mac: One cell in one read: 0.28 W for 80 ns in a pair of 4096 x 4096 arrays, from
            Gokmen and Vlasov, "Acceleration of deep neural network training with resistive
            cross-point devices".
        digital_add: In 16-bit floating point at 45 nm, from Horowitz, "Computing's energy problem
            (and what we can do about it)".
        digital_multiply: The same.
        neuron: One output of a noisy neuron, ghost or pilot: the picojoule that Hamerly et al.,
            "Large-scale optical neural networks based on photoelectric multiplication", allow.
        photon: One detected photon, at the 1550 nm of that paper and with no losses.
    """

    adc_per_bit: float = 100e-15
    adc_thermal: float = 1e-18
    dac_per_bit: float = 50e-15
    analog_mac: float = 1.3e-15
    digital_add: float = 0.4e-12
    digital_multiply: float = 1.1e-12
    neuron: float = 1e-12
    photon: float = 1.28e-19

    def __post_init__(self) -> None:
        vars(self).update({name: check_level(name, value) for name, value in vars(self).items()})

    def adc(self, bits: int | None) -> float:
        """Return the joules of one conversion of an output."""
        bits = bits or UNSTATED_BITS
        return self.adc_per_bit * bits + self.adc_thermal * 4.0**bits

    def dac(self, bits: int | None) -> float:
        """Return the joules of one conversion of an input."""
        return self.dac_per_bit * (bits or UNSTATED_BITS)


def check_prices(prices: object) -> Prices:
    """Return the prices, or the default ones for None."""
    if not isinstance(prices, Prices | None):
        raise TypeError(
            f"prices must be a Prices, such as Prices(analog_mac=1e-14), not {prices!r}."
        )
    return prices or Prices()
