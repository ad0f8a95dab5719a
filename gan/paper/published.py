"""The paper's tables as data: the runs behind each column, and the published mean (std) of each cell."""

from typing import NamedTuple

from gan.system.errors import UserError


class Case(NamedTuple):
    """What the runs behind a group of columns are trained on."""

    data: str
    network: str
    batch_size: int | None = None

    @property
    def name(self) -> str:
        return f"{self.data}-{self.network}" + (f"-b{self.batch_size}" if self.batch_size else "")


class Table(NamedTuple):
    title: str
    cases: tuple[Case, ...]
    scores: tuple[str, ...]
    rows: dict[str, str]  # a method's cells, case by case; "-" where the paper has no figure
    best_seed: bool = False  # the cell is the best run's score, not the mean

    def published(self, method: str, case: Case, score: str) -> str:
        if method not in self.rows:
            return "-"
        cell = self.rows[method].split()[self.cases.index(case) * len(self.scores) + self.scores.index(score)]
        return cell.replace("(", " (")


_POINTS = Case("grid", "mlp"), Case("ring", "mlp")
_CONV2 = tuple(Case("stacked-mnist", "conv2", size) for size in (64, 128, 256))
_CONV3 = tuple(Case("stacked-mnist", "conv3", size) for size in (64, 128, 256))
_CONV4 = (Case("stacked-mnist", "conv4"),)
_DCGAN = Case("cifar10", "dcgan"), Case("cifar100", "dcgan"), Case("stl10", "dcgan")
_RESNET = Case("cifar10", "resnet"), Case("stl10", "resnet"), Case("stl10", "resnet96")
_SPREAD, _DIGITS, _QUALITY = ("modes", "high_quality"), ("modes", "kl"), ("is", "fid", "swd")

# fmt: off
TABLES = {
    1: Table("Ring and Grid", _POINTS, _SPREAD, {
        "gan":       "22.9(4)   76(13)  7.4(2)   76(25)",
        "wgan-gp":   "24.9(0.3) 77(10)  7.1(1)   9(5)",
        "mdgan-v2":  "25(0)     68(11)  5(3)     20(15)",
        "unrolled":  "19.7(1)   78(19)  8(0)     77(18)",
        "veegan":    "25(0)     67(3)   8(0)     29(5)",
        "gdpp":      "20.5(5)   79(23)  7.5(0.8) 73(25)",
        "pacgan2":   "23.6(4)   65(28)  8(0)     81(15)",
        "bures":     "25(0)     82(1)   8(0)     82(4)",
    }),
    2: Table("Stacked MNIST, 3 layers", _CONV3, _DIGITS, {
        "gan":       "993.3(3.1)  0.28(0.02)  995.4(1.7) 0.24(0.02)  998.3(1.2) 0.21(0.02)",
        "wgan-gp":   "980.2(57)   0.26(0.34)  838.3(219) 1.05(1)     785.1(389) 1.6(2.4)",
        "mdgan-v1":  "233.8(250)  5.0(1.6)    204.0(202) 4.9(1.3)    215.5(213) 5.0(1.2)",
        "mdgan-v2":  "299.9(457)  4.8(3.0)    300.4(457) 4.7(3.0)    200.0(398) 5.5(2.6)",
        "unrolled":  "934.7(107)  0.72(0.51)  874.1(290) 0.98(1.46)  884.9(290) 0.90(1.4)",
        "veegan":    "974.2(10.3) 0.33(0.05)  687.9(447) 2.04(2.61)  395.6(466) 3.52(2.64)",
        "gdpp":      "894.2(298)  0.92(1.92)  897.1(299) 0.88(1.93)  997.5(1.4) 0.20(0.02)",
        "pacgan2":   "989.8(4.0)  0.33(0.02)  993.3(4.8) 0.29(0.04)  897.7(299) 0.87(1.94)",
        "bures":     "993.5(2.7)  0.29(0.02)  996.3(1.6) 0.25(0.02)  997.1(2.4) 0.23(0.01)",
    }),
    3: Table("Stacked MNIST, 4 layers", _CONV4, _DIGITS, {
        "gan":       "21.6(25.8)   5.10(0.83)",
        "wgan-gp":   "999.7(0.6)   0.11(0.006)",
        "mdgan-v2":  "729.5(297.9) 1.76(1.65)",
        "unrolled":  "24.3(23.61)  4.96(0.68)",
        "veegan":    "816.1(269.6) 1.33(1.46)",
        "gdpp":      "33.3(39.4)   4.92(0.80)",
        "pacgan2":   "972.4(12.0)  0.45(0.06)",
        "bures":     "989.9(4.7)   0.38(0.06)",
    }),
    4: Table("CIFAR and STL-10, DCGAN", _DCGAN, _QUALITY, {
        "gan":       "5.67(0.22) 59(8.5) 3.7(0.9)  5.2(1.1) 91.7(66) 7.8(4.9)  2.9(1.8) 237(54) 12.3(4.1)",
        "wgan-gp":   "2.01(0.47) 291(87) 8.3(1.9)  1.2(0.5) 283(113) 9.7(2.5)  - - -",
        "unrolled":  "3.1(0.6) 148(42) 9.0(5)  3.2(0.7) 172.9(40) 13.1(9.2)  - - -",
        "veegan":    "2.5(0.6) 198(33.5) 12.0(3)  2.8(0.7) 177.2(27) 12.8(3.9)  - - -",
        "gdpp":      "5.76(0.27) 62.1(5.5) 4.1(1.1)  5.9(0.2) 65.0(8) 4.4(1.9)  3.3(2.2) 232(84) 8.2(4.0)",
        "pacgan2":   "5.51(0.18) 60.61(5.9) 2.95(1)  5.6(0.1) 59.9(5.2) 4.0(1.8)  4.7(1.5) 161(36) 8.1(4.3)",
        "bures":     "6.34(0.17) 43.7(0.9) 2.1(0.6)  6.5(0.1) 47.2(1.2) 2.1(1.0)  7.6(0.3) 109(7) 2.3(0.3)",
    }),
    5: Table("ResNets, best score during training", _RESNET, ("is", "fid"), {
        "bures":     "8.81(0.08) 12.91(0.40)  9.67(0.19) 31.42(1.01)  11.11(0.19) 50.9(0.13)",
    }),
    6: Table("Time for one step; the paper's on a Quadro P4000", (*_POINTS, _CONV3[2], *_DCGAN), ("ms",), {
        "gan":       "1.28(0.008) 1.28(0.016) 540(0.5) 650(20)  640(0.8) 6000(10)",
        "wgan-gp":   "9.0(0.04)   8.96(0.04)  2990(4)  3410(9)  3410(6)  36500(30)",
        "unrolled":  "3.92(0.008) 3.92(0.028) 1900(2)  2170(3)  2180(4)  21990(60)",
        "mdgan-v2":  "3.24(0.008) 3.24(0.032) 1660(2)  1980(2)  1980(2)  18000(30)",
        "veegan":    "1.96(0.012) 1.96(0.02)  560(6)   660(6)   650(4)   6100(30)",
        "gdpp":      "15.68(1.0)  16.16(0.2)  690(20)  800(20)  800(20)  7460(30)",
        "pacgan2":   "1.72(0.016) 1.72(0.024) 770(6)   910(7)   910(7)   8020(8)",
        "frobenius": "2.32(0.024) 2.28(0.028) 980(4)   1090(4)  1090(3)  13600(10)",
        "bures":     "11.16(0.016) 11.92(0.04) 720(20) 820(1)   820(0.8) 7600(30)",
        "alt-bures": "11.92(0.024) 11.12(0.04) 980(8)  1150(7)  1150(7)  10100(30)",
    }),
    7: Table("DCGAN, best run", _DCGAN, ("is",), {
        "gan":       "5.92 6.33 6.13",
        "wgan-gp":   "2.54 2.56 -",
        "unrolled":  "4.06 4.14 -",
        "veegan":    "3.51 3.85 -",
        "gdpp":      "6.21 6.32 6.05",
        "bures":     "6.69 6.67 7.94",
        "alt-bures": "6.40 6.48 7.88",
    }, best_seed=True),
    8: Table("Ring and Grid, ablation", _POINTS, _SPREAD, {
        "frobenius": "25(0) 73(1)  8(0) 59(16)",
        "bures":     "25(0) 82(1)  8(0) 82(4)",
        "alt-bures": "25(0) 84(1)  8(0) 84(6)",
    }),
    9: Table("Stacked MNIST, 2 layers", _CONV2, _DIGITS, {
        "gan":       "970.5(5.8) 0.47(0.04)  972.7(6.4) 0.44(0.02)  979(3.5)    0.41(0.03)",
        "wgan-gp":   "996.7(1.6) 0.25(0.01)  997.5(0.9) 0.22(0.01)  998.1(1.5)  0.21(0.05)",
        "mdgan-v1":  "115.9(197) 5.5(1.4)    260.9(267) 4.9(1.7)    134.3(157)  5.8(0.9)",
        "mdgan-v2":  "698.1(456) 2.2(3.0)    898.4(299) 0.86(1.9)   599.2(488)  2.8(3.2)",
        "unrolled":  "953.5(11)  0.71(0.06)  971.4(4.8) 0.60(0.04)  966.2(17.3) 0.58(0.10)",
        "veegan":    "876.7(290) 0.92(1.6)   688.5(443) 1.9(2.4)    775.9(386)  1.54(2.2)",
        "gdpp":      "974.4(3.3) 0.45(0.02)  978.2(7.6) 0.43(0.03)  980.5(6.0)  0.41(0.03)",
        "pacgan2":   "969.8(6.9) 0.54(0.04)  971.1(3.6) 0.51(0.01)  977.9(4.3)  0.48(0.02)",
        "frobenius": "975.8(8.0) 0.34(0.03)  981.0(4.1) 0.28(0.02)  981.8(3.2)  0.25(0.01)",
        "bures":     "973.2(1.3) 0.36(0.02)  979.9(4.0) 0.30(0.02)  981.1(4.9)  0.25(0.01)",
        "alt-bures": "975.4(6.8) 0.37(0.02)  978.2(5.4) 0.30(0.01)  980.2(3.0)  0.28(0.01)",
    }),
    10: Table("CIFAR and STL-10, DCGAN, ablation", _DCGAN, _QUALITY, {
        "frobenius": "5.40(0.16) 57.7(4.8) 1.3(0.3)  5.52(0.16) 60.1(4.4) 1.6(0.5)  "
                     "6.26(0.15) 132.18(3.6) 1.8(0.4)",
        "bures":     "6.34(0.17) 43.7(0.9) 2.1(0.6)  6.5(0.1) 47.2(1.2) 2.1(1.0)  7.6(0.3) 109(7) 2.3(0.3)",
        "alt-bures": "6.23(0.07) 45.4(2.8) 1.7(0.9)  6.4(0.1) 49.4(3.4) 1.8(0.6)  7.5(0.3) 110(4) 2.8(0.4)",
    }),
    11: Table("Stacked MNIST, 4 layers, ablation", _CONV4, _DIGITS, {
        "frobenius": "984.7(6.4) 0.38(0.04)",
        "bures":     "989.9(4.7) 0.38(0.06)",
        "alt-bures": "990.0(4.9) 0.33(0.04)",
    }),
}
# fmt: on


def chosen_cases(table: Table, data: list[str] | None, batch_size: int | None) -> list[Case]:
    """The table's columns for these data sets and this batch size; None keeps all."""
    names = list(dict.fromkeys(case.data for case in table.cases))
    if unknown := [name for name in data or [] if name not in names]:
        raise UserError(f"--data for this table takes {', '.join(names)}, not '{unknown[0]}'.")
    cases = [c for c in table.cases if c.data in (data or names) and batch_size in (None, c.batch_size)]
    if not cases:
        raise UserError(f"This table has no column for --batch-size {batch_size}.")
    return cases
