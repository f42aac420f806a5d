"""Networks with named groups of tensors, and the tasks that give them a loss and a score."""

from rayfl.core.options import Registry
from rayfl.core.user_code import is_reference
from rayfl.models.architecture import Architecture
from rayfl.models.foundation.architecture import HuggingFaceModel
from rayfl.models.own import OwnModel as OwnModel
from rayfl.models.own import UserModel
from rayfl.models.plain import Cnn, LeNet, Mlp
from rayfl.models.resnet import ResNet8, ResNet10, ResNet18
from rayfl.models.sequences import LinearModel, LstmModel, Transformer
from rayfl.models.timm import Timm
from rayfl.models.torchvision import Torchvision

MODELS = Registry(
    "model",
    Architecture,
    {
        "linear": LinearModel,
        "mlp": Mlp,
        "lenet": LeNet,
        "cnn": Cnn,
        "resnet8": ResNet8,
        "resnet10": ResNet10,
        "resnet18": ResNet18,
        "lstm": LstmModel,
        "transformer": Transformer,
        "timm": Timm,
        "torchvision": Torchvision,
        "hf": HuggingFaceModel,
    },
    other=lambda name: UserModel if is_reference(name) else None,
)
