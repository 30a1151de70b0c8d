"""The classes of the optimizer states. Pickles refer to them by this module's name."""

from jaxops._frontend import pickles
from jaxops.optim._accumulate import AccumulateState, CountingAccumulateState
from jaxops.optim._lagging import CatchUpState, Constants, Mark
from jaxops.optim._lazy.step_counts import RoundingState
from jaxops.optim._log_sums import LogSum
from jaxops.optim._owners import OwnersState
from jaxops.optim._param_ema import ParamEmaState
from jaxops.optim._row_rules import FtrlState, ScaleByAdamPerRowState
from jaxops.optim._stochastic_round import StochasticRoundState

pickles.store_as_members_of(
    __name__,
    AccumulateState,
    CatchUpState,
    Constants,
    CountingAccumulateState,
    FtrlState,
    LogSum,
    Mark,
    OwnersState,
    ParamEmaState,
    RoundingState,
    ScaleByAdamPerRowState,
    StochasticRoundState,
)
