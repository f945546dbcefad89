"""What tests in several folders share. A module that one folder uses lies in that folder."""
