"""What each engine does where the user gives no setting."""
