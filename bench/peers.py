"""Other tools doing the same work, from their own releases, and the bare cipher."""

import copy
import ctypes
import ctypes.util
import importlib
import logging
import os
from unittest import mock

import numpy as np
from rounds import WEIGHT

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"


def bare_cipher(size):
    """Return a call that makes `size` bytes of AES-256-CTR, in cache, with the same libcrypto."""
    crypto, pointer = ctypes.CDLL(ctypes.util.find_library("crypto")), ctypes.c_void_p
    crypto.EVP_CIPHER_CTX_new.restype = crypto.EVP_aes_256_ctr.restype = pointer
    context, cipher = pointer(crypto.EVP_CIPHER_CTX_new()), pointer(crypto.EVP_aes_256_ctr())
    assert crypto.EVP_EncryptInit_ex(context, cipher, None, os.urandom(32), bytes(16))
    block = ctypes.create_string_buffer(250_000)  # long enough to hide the cost of the call
    written = ctypes.byref(ctypes.c_int())

    def run():
        for _ in range(size // len(block)):
            assert crypto.EVP_EncryptUpdate(context, block, written, block, len(block))

    return run


class FlowerRound:
    """Flower's SecAgg+ workflow and client mod, with messages handed over in memory."""

    def __init__(self, nodes, values, dropping=0):
        self.nodes, self.values = range(1, nodes + 1), values
        self.dropped = self.nodes[:dropping]

    def run(self):
        from flwr.app import ConfigRecord, Context, RecordDict
        from flwr.client.mod.secure_aggregation import secaggplus_mod
        from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
        from flwr.compat.common import recorddict_compat as compat
        from flwr.server import LegacyContext, SimpleClientManager
        from flwr.server.compat.grid_client_proxy import GridClientProxy
        from flwr.server.strategy import FedAvg
        from flwr.server.workflow import SecAggPlusWorkflow, constant
        from flwr.supercore.task_identity import TaskIdentity

        logging.getLogger("flwr").setLevel(logging.ERROR)
        TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1
        self.mod, self.parameters = secaggplus_mod, ndarrays_to_parameters([self.values])
        self.contexts = {node: Context(1, node, {}, RecordDict(), {}) for node in self.nodes}
        manager = SimpleClientManager()
        for node in self.nodes:
            manager.register(GridClientProxy(node, self, 1))
        server = LegacyContext(Context(1, 0, {}, RecordDict(), {}), None, FedAvg(), manager)
        state = server.state
        state[constant.MAIN_CONFIGS_RECORD] = ConfigRecord({constant.Key.CURRENT_ROUND: 1})
        # An empty model goes out: sending the model is not part of aggregation.
        nothing = ndarrays_to_parameters([])
        state[constant.MAIN_PARAMS_RECORD] = compat.parameters_to_arrayrecord(nothing, True)

        SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=0.7)(self, server)
        mean = compat.arrayrecord_to_parameters(state[constant.MAIN_PARAMS_RECORD], True)
        assert np.allclose(parameters_to_ndarrays(mean)[0], self.values, atol=1e-3)

    def send_and_receive(self, messages, timeout=None):
        from flwr.app import Message, RecordDict

        replies = []
        for shared in messages:
            node = shared.metadata.dst_node_id
            content = RecordDict({key: record.copy() for key, record in shared.content.items()})
            message = Message(content, dst_node_id=node, message_type="train")
            stage = content["secaggplus_configs"]["stage"]
            if node not in self.dropped or stage in ("setup", "share_keys"):
                replies.append(self.mod(message, self.contexts[node], self._train))
        return replies

    def _train(self, message, context):
        from flwr.app import Message
        from flwr.common import Code, FitRes, Status
        from flwr.compat.common import recorddict_compat as compat

        result = FitRes(Status(Code.OK, ""), self.parameters, WEIGHT, {})
        return Message(compat.fitres_to_recorddict(result, keep_input=True), reply_to=message)


def flower_masking_step(nodes, values):
    """Return a call that repeats one node's masking step, as a real round called it."""
    module = importlib.import_module("flwr.client.mod.secure_aggregation.secaggplus_mod")
    from flwr.common import ndarrays_to_parameters

    step = module._collect_masked_vectors
    calls = []

    def record(*arguments):
        calls.append(copy.deepcopy(arguments))
        return step(*arguments)

    with mock.patch.object(module, step.__name__, record):
        FlowerRound(nodes, values[:100]).run()
    state, configs, weight, _ = calls[-1]
    parameters = ndarrays_to_parameters([values])
    return lambda: step(state, configs, weight, parameters)


def fedbiomed_lom(nodes, values):
    from fedbiomed.common.secagg import SecaggLomCrypter

    names = [f"n{index}" for index in range(nodes)]
    secrets, listed = {name: os.urandom(32) for name in names[1:]}, values.tolist()
    crypter = SecaggLomCrypter("a nonce")
    return lambda: crypter.encrypt(1, names[0], listed, secrets, names, weight=WEIGHT)


def declearn_masking(nodes, values):
    """Through a Vector, as models go: its call for a bare array is far slower."""
    from declearn.model.sklearn import NumpyVector
    from declearn.secagg.masking import MaskingEncrypter

    seeds = list(range(nodes - 1))
    encrypter = MaskingEncrypter(seeds[::2], seeds[1::2], bitsize=32, clipval=8)
    return lambda: encrypter.encrypt_vector(NumpyVector({"values": values}))


def tenseal_ckks(values):
    """With the parameters that NVFlare provisions by default."""
    import tenseal

    context = tenseal.context(tenseal.SCHEME_TYPE.CKKS, 8192, coeff_mod_bit_sizes=[60, 40, 40])
    context.global_scale = 2**40
    slots = 4096
    return lambda: [
        tenseal.ckks_vector(context, values[at : at + slots] * WEIGHT).serialize()
        for at in range(0, len(values), slots)
    ]


def upload_bytes(upload):
    """The size of what one of the calls above returns, in its tool's own serialisation."""
    if isinstance(upload, dict):  # Flower
        return sum(map(len, upload["masked_params"]))
    if isinstance(upload, list) and isinstance(upload[0], bytes):  # TenSEAL
        return sum(map(len, upload))
    if isinstance(upload, list):  # Fed-BioMed, whose serialiser is MessagePack
        import msgpack

        return len(msgpack.packb(upload))
    return 4 * len(upload[0])  # declearn's 32-bit words, before it serialises them
