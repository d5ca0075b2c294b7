// For `node --require`. It keeps a server that would listen on every interface to loopback.
const { Server } = require("node:net");

// Giving `listen` a host would make it bind later, and some servers ask for their port at once.
const bind = Server.prototype._listen2;
Server.prototype._listen2 = function (_address, port, _family, ...rest) {
  return bind.call(this, "127.0.0.1", port, 4, ...rest);
};
