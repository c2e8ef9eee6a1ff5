"""The live service: the stages as one Faust topology between Kafka topics."""
