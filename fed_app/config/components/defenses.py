"""The values of `defense.name`."""

from fed_app.config.registry import Entry, Registry

DEFENSES = Registry(
    {
        "layer-ad": Entry(
            "fed_app.strategies:LayerAD", "Cuts the per-layer correlation graph; the default"
        ),
        "mst-ad": Entry(
            "fed_app.strategies:MstAD", "Cuts the maximum spanning tree (Ranjan et al.)"
        ),
        "density-ad": Entry(
            "fed_app.strategies:DensityAD", "Separates the densest subgraph (Ranjan et al.)"
        ),
        "foolsgold": Entry(
            "fed_app.strategies:FoolsGold", "Lowers the weight of clients whose histories agree"
        ),
        "flame": Entry(
            "fed_app.strategies:Flame", "Keeps the majority cluster, clips and adds noise"
        ),
        "fltrust": Entry(
            "fed_app.strategies:FLTrust", "Weighs clients by agreement with the server's own update"
        ),
        "align-ins": Entry(
            "fed_app.strategies:AlignIns", "Keeps clients of typical direction and sign agreement"
        ),
        "mars": Entry(
            "fed_app.strategies:Mars", "Excludes the cluster with the most sensitive channels"
        ),
        "deep-sight": Entry(
            "fed_app.strategies:DeepSight", "Excludes clusters that update few classes, and clips"
        ),
        "robust-learning-rate": Entry(
            "fed_app.strategies:RobustLearningRate", "Negates the mean where signs disagree"
        ),
        "backdoor-indicator": Entry(
            "fed_app.strategies:BackdoorIndicator",
            "Excludes clients that preserve the server's indicator task",
        ),
        "geomed": Entry("fed_app.strategies:GeoMed", "Geometric median"),
        "median": Entry("fed_app.strategies:Median", "Coordinate-wise median"),
        "trimmed-mean": Entry(
            "fed_app.strategies:TrimmedMean", "Coordinate-wise mean without the extremes"
        ),
        "krum": Entry("fed_app.strategies:Krum", "The update nearest to its neighbors"),
        "multi-krum": Entry(
            "fed_app.strategies:MultiKrum", "The mean of the updates that Krum ranks best"
        ),
        "bulyan": Entry(
            "fed_app.strategies:Bulyan", "Repeated Krum, then a mean around the median"
        ),
        "norm-clip": Entry("fed_app.strategies:NormClip", "The mean of updates clipped in norm"),
        "sfat": Entry(
            "fed_app.strategies:Sfat", "No defense: a mean that favors the most robust model"
        ),
        "fedavg": Entry("fed_app.strategies:Mean", "No defense: the weighted mean"),
        "oracle": Entry(
            "fed_app.server.oracle:Oracle",
            "Excludes exactly the attackers; a baseline for simulations",
        ),
    }
)

MAJORITY_BASED_DEFENSES = ("geomed", "median", "trimmed-mean", "krum", "multi-krum", "bulyan")
# The defenses that cannot run without samples on the server.
SAMPLE_BASED_DEFENSES = ("fltrust", "sfat")
