from .reference import Backend


class CppBackend(Backend):
    def decline(self, device):
        return "not written yet"
