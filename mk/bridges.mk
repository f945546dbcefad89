.PHONY: bridges test-bridges

bridges: $(BRIDGES:bridges/%=install-bridge-%) ## Install the bridges, and their hosts, into the active environment

test-bridges: $(BRIDGES:bridges/%=test-%) ## Build both bridges, each in an environment of its own, and test them
