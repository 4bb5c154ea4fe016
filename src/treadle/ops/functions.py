"""The operations that are offered as `treadle.name`. Each module says which are its own."""

from treadle.ops.binary import *
from treadle.ops.conversion import *
from treadle.ops.creation import *
from treadle.ops.distances import *
from treadle.ops.einsum import *
from treadle.ops.elementwise import *
from treadle.ops.exchange import *
from treadle.ops.generator import *
from treadle.ops.indexing import *
from treadle.ops.joining import *
from treadle.ops.printing import *
from treadle.ops.products import *
from treadle.ops.random import *
from treadle.ops.reductions import *
from treadle.ops.scattering import *
from treadle.ops.searching import *
from treadle.ops.shaping import *
from treadle.ops.sorting import *
from treadle.ops.special import *
from treadle.ops.triangles import *
