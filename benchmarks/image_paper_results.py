"""The FEB-RE paper's published results, in percent or as counts. None marks an unreported value."""

# Units, training accuracy, test accuracy.
TABLE_2 = {
    "mnist": {
        "unpruned": (50, 99.70, 97.90),
        "0.95": (34, 99.69, 96.81),
        "0.9": (18, 97.68, 95.6),
        "0.85": (15, 97.46, 95.17),
        "0.8": (13, 97.21, 94.67),
        "0.75": (10, 95.74, 92.35),
    },
    "notmnist": {
        "unpruned": (50, 98.10, 97.36),
        "0.95": (31, 97.77, 97.08),
        "0.9": (18, 96.77, 95.86),
        "0.85": (14, 96.32, 94.75),
        "0.8": (12, 95.35, 94.4),
        "0.75": (10, 93.16, 91.32),
    },
    "fashion": {
        "unpruned": (50, 93.32, 88.98),
        "0.95": (38, 90.5, 86.91),
        "0.9": (20, 86.97, 83.56),
        "0.85": (17, 86.26, 82.87),
        "0.8": (15, 84.66, 81.59),
        "0.75": (12, 82.02, 79.29),
    },
}

# The same, and the number of OAS rules.
TABLE_3 = {
    "mnist": {
        "duplicates": (18, 97.68, 95.60, 335),
        "complements": (16, 92.18, 90.68, 78),
        "retrained": (16, 99.72, 97.75, 70),
    },
    "notmnist": {
        "duplicates": (18, 96.77, 95.86, 737),
        "complements": (15, 91.18, 90.65, 103),
        "retrained": (15, 97.65, 96.26, 75),
    },
    "fashion": {
        "duplicates": (20, 86.97, 83.56, 3368),
        "complements": (16, 80.91, 79.14, 223),
        "retrained": (16, 92.77, 88.27, 165),
    },
}

# The network's accuracy; then for OAS and for CRED: accuracy, fidelity, average coverage, rules.
_RULES = {
    "mnist": (99.70, (98.20, 98.19, 8.08, 70), (99.77, 99.78, 10.79, 38)),
    "notmnist": (98.10, (97.65, 97.89, 9.19, 75), (99.25, 97.14, 8.03, 42)),
    "fashion": (93.32, (92.77, 92.92, 8.86, 165), (94.54, 95.06, 11.45, 52)),
    "mnist_partial": (99.96, (99.65, 99.67, 23.13, 29), (99.96, 99.97, 31.97, 16)),
    "notmnist_partial": (99.24, (98.71, 98.89, 24.43, 28), (99.43, 99.23, 25.35, 14)),
    "fashion_partial": (99.77, (97.59, 97.60, 22.98, 26), (99.69, 99.98, 24.97, 14)),
}
# The paper's "average coverage" corresponds to our mean share. It reports no value for Eq. 6.
TABLE_4 = {
    name: {
        "network": (network, None, None, None, None),
        "OAS": (*oas[:3], None, oas[3]),
        "CRED": (*cred[:3], None, cred[3]),
    }
    for name, (network, oas, cred) in _RULES.items()
}

# Fidelity on sampled images. The paper does not measure off-data fidelity.
TABLE_5 = {
    name: {"OAS": (oas, None), "CRED": (cred, None)}
    for name, oas, cred in [
        ("mnist", 91.46, 48.79),
        ("notmnist", 95.11, 64.59),
        ("fashion", 84.97, 43.72),
        ("mnist_partial", 95.84, 69.64),
        ("notmnist_partial", 98.20, 73.99),
        ("fashion_partial", 92.30, 67.86),
    ]
}
