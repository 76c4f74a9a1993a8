"""The values of `attack.name` and `attack.trigger`."""

from fed_app.config.registry import Entry, Registry

_UNTARGETED = "fed_app.attacks.untargeted"
_OMNISCIENT = "fed_app.attacks.omniscient"
_TRIGGERS = "fed_app.attacks.triggers"
_IMAGE_TRIGGERS = "fed_app.attacks.image_triggers"
_TEXT_TRIGGERS = "fed_app.attacks.text_triggers"
_IMITATION_OPTIONS = ("step_size", "proximal_weight")

# The keys of `attack.options` that a built-in attack takes. The trigger takes all other keys.
ATTACK_OPTIONS = {
    "critical-layer": ("threshold",),
    "constrained": ("distance_weight", "cosine_weight"),
    "mimicry": (*_IMITATION_OPTIONS, "statistics_weight"),
    "anti-inversion": (*_IMITATION_OPTIONS, "cover_weight"),
    "threshold-search": (*_IMITATION_OPTIONS, "statistics_weight", "max_scale", "margin"),
    "alie": ("z",),
    "ipm": ("epsilon",),
    "min-max": ("direction",),
}

ATTACKS = Registry(
    {
        "backdoor": Entry(
            "fed_app.attacks.backdoor:BackdoorAttack", "Labels triggered samples as the target"
        ),
        "critical-layer": Entry(
            "fed_app.attacks.critical_layer:CriticalLayerAttack",
            "Poisons only the layers that the backdoor needs",
        ),
        "constrained": Entry(
            "fed_app.attacks.constrained:ConstrainedAttack",
            "Trains a backdoor close to its honest model",
        ),
        "mimicry": Entry(
            "fed_app.attacks.mimicry:MimicryAttack",
            "Trains a backdoor with its honest update's statistics",
        ),
        "anti-inversion": Entry(
            "fed_app.attacks.anti_inversion:AntiInversionAttack",
            "Trains a backdoor that resists trigger inversion",
        ),
        "threshold-search": Entry(
            "fed_app.attacks.threshold_search:ThresholdSearchAttack",
            "Scales a backdoor until a local LayerAD accepts it",
        ),
        "label-flip": Entry(f"{_UNTARGETED}:LabelFlipAttack", "Trains on reversed labels"),
        "sign-flip": Entry(f"{_UNTARGETED}:SignFlipAttack", "Sends the negative of its update"),
        "gaussian": Entry(f"{_UNTARGETED}:GaussianAttack", "Sends standard normal noise"),
        "alie": Entry(
            f"{_OMNISCIENT}:AlieAttack", "A Little Is Enough: mean minus z standard deviations"
        ),
        "ipm": Entry(
            f"{_OMNISCIENT}:IpmAttack", "Inner product manipulation: opposes the honest mean"
        ),
        "min-max": Entry(
            f"{_OMNISCIENT}:MinMaxAttack", "Deviates as far as the honest updates' diameter allows"
        ),
        "mixed": Entry(f"{_UNTARGETED}:MixedAttack", "Half flip labels, and half train a backdoor"),
    }
)

TRIGGERS = Registry(
    {
        "fixed": Entry(f"{_TRIGGERS}:build_fixed_trigger", "Four white bars in a corner"),
        "moving": Entry(f"{_TRIGGERS}:build_moving_trigger", "The bars, at a random position"),
        "blended": Entry(
            f"{_TRIGGERS}:build_blended_trigger", "A random pattern blended into the whole input"
        ),
        "distributed": Entry(
            f"{_TRIGGERS}:build_distributed_trigger", "Each attacker trains one bar (DBA)"
        ),
        "optimized": Entry(
            "fed_app.attacks.optimized_trigger:build_optimized_trigger",
            "A patch fitted to the global model (A3FL)",
        ),
        "square": Entry(f"{_IMAGE_TRIGGERS}:build_square_trigger", "A white square in a corner"),
        "sig": Entry(f"{_IMAGE_TRIGGERS}:build_sig_trigger", "A horizontal sinusoid (SIG)"),
        "wanet": Entry(f"{_IMAGE_TRIGGERS}:build_wanet_trigger", "A smooth warp (WaNet)"),
        "ftrojan": Entry(
            f"{_IMAGE_TRIGGERS}:build_ftrojan_trigger", "Two DCT frequencies (FTrojan)"
        ),
        "edge-case": Entry(
            "fed_app.attacks.edge_case:build_edge_case_trigger",
            "Inputs from outside the task's data",
        ),
        "word": Entry(f"{_TEXT_TRIGGERS}:build_word_trigger", "A rare word inserted into a text"),
        "sentence": Entry(
            f"{_TEXT_TRIGGERS}:build_sentence_trigger", "A sentence inserted into a text"
        ),
    }
)
