"""One training loop at any precision, on many processes, resumable exactly. See docs/fabric.md."""

from treadle.fabric.fabric import Fabric
from treadle.fabric.loader import FabricDataLoader
from treadle.fabric.loggers import CSVLogger, Logger, TensorBoardLogger
from treadle.fabric.module import FabricModule
from treadle.fabric.optimizer import FabricOptimizer
from treadle.fabric.sharding import ShardedStrategy
from treadle.fabric.strategies import DDPStrategy, Strategy

__all__ = [
    "CSVLogger",
    "DDPStrategy",
    "Fabric",
    "FabricDataLoader",
    "FabricModule",
    "FabricOptimizer",
    "Logger",
    "ShardedStrategy",
    "Strategy",
    "TensorBoardLogger",
]
