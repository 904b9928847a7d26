"""`--cluster nats://HOST:PORT`: finding frontends, and sharing prefills, through a broker."""
