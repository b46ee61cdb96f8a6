"""`watch` on the schema and the traffic of a ticket tracker."""
