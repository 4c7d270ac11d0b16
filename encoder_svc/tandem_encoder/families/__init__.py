"""Model families. Each lays media out without torch, and loads its tower only when asked."""
