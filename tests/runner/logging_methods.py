"""Methods that log what a test can work out."""

import rayfl


class Logging(rayfl.FedAvg):
    def train(self, client):
        client.fit()
        client.state["visits"] = client.state.get("visits", 0) + 1
        client.log["mark"] = 10 * client.round + client.index
        client.log["round"] = client.state["visits"]

    def update(self, server):
        super().update(server)
        server.log["accuracy"] = server.state["double"] = 2.0 * server.round
        server.log["mean index"] = sum(server.participants) / len(server.participants)


class Noting(rayfl.Personalizer):
    def personalize(self, client):
        client.log["own index"] = client.index
